"""The network layer between clients and routes: listeners, TLS, authorization and error statuses."""
