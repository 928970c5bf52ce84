"""The Django adapter. Add "pool_integrations" to INSTALLED_APPS."""
