"""`run`: start a command, stand in for it, watch it, and replay it up the remedy ladder."""
