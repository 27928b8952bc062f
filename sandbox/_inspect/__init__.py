"""Looking at the user's functions and objects, without running them."""
