"""The poolcheck command: it reads settings, servers and running workers, and says whether the fleet fits."""
