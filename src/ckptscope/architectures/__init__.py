"""What each loader needs of a model: tables that are generated from the loaders themselves."""
