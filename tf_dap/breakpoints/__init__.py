"""Works out whether each breakpoint can fire, and says why when it cannot."""
