"""From scalar expressions to C statements, which the templates place."""
