from testing.cuda_fixtures import to_gpu  # noqa: F401
