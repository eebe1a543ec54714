"""Its presence puts this folder on the path, so that every room can import the references here."""
