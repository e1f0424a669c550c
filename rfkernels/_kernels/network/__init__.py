"""Networks of layers: their exact recursion, and sampled networks of finite width."""
