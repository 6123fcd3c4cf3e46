"""Which machines, in which traces of an archive, are unlike the rest."""
