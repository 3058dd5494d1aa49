"""Installs finegrad as its users do. `make check-install` runs this."""
