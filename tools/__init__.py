"""What builds and checks the project: the exporter, the nbval glue and the book."""
