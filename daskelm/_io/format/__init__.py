"""The file formats, apart from the classes that they are read into."""
