"""Reading what releases stored before results had evidence. They hold these digests, so no encoding here may change."""
