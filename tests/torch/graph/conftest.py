from support.fusing import no_hidden_failure  # noqa: F401 (a fixture)
