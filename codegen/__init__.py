"""Generates the C++ op table, the hosts' bindings and the API reference from the YAML."""
