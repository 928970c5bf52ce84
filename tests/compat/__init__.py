"""Other people's tests and packages, run on the pool and on stock. See docs/compatibility.md."""
