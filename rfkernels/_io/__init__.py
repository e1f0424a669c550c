"""Files that appear whole or not at all, and arrays read without trusting them."""
