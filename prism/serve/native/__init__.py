"""The native API, which also has the routes that describe and monitor the server."""
