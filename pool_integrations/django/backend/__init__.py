"""An ENGINE by name, for test runners and wrapping backends that need one."""
