"""One outside thing per module, with no policy. Library errors stop here."""
