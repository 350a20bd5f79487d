"""Each folder here needs its library's own environment: run `make test-integrations`.

Pytest puts this file's folder on the path, which lets both import `steps` and `launches`.
"""
