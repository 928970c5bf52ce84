"""Budget arithmetic and advice as pure functions, and the facts that they need from a server."""
