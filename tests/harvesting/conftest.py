from testing.store_fixtures import computed_parts, reference_store, small_parts, store_copy, tiny_engine  # noqa: F401
