"""One track for each signal: what it remembers, and how a tick moves it on."""
