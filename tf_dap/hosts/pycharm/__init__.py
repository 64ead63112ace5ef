"""The host for JetBrains' pydevd, the back end of PyCharm's Debug button."""
