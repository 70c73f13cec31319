from support.fixtures import any_model, layout, model, pack  # noqa: F401
