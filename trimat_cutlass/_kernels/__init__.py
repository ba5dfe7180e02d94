"""One module per kernel family: which problems it serves, and the launches that serve them."""
