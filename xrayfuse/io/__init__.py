"""Image and DICOM readers, and the cache."""
