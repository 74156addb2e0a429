"""The bus back end for several processes, on NATS with JetStream."""
