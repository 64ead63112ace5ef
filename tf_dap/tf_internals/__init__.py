"""Every private TensorFlow name that tf-dap uses. Import `required` first: it checks them."""
