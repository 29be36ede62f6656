"""Reading of files and data frames into a `Table` of named columns, and parsing of its cells."""
