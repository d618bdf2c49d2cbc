"""Try the methods on many architectures, and write docs/models.md. See __main__.py."""
