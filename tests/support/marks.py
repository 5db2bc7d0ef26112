"""Marks that several test files use."""

import pytest

on_both_routes = pytest.mark.parametrize("link", ["postgres", "pgbouncer"], indirect=True)
