from support.fixtures import any_model, model, pack  # noqa: F401
