"""Episodes, transition counts, id vocabularies and readers."""
