"""Jobs that write folders: converting, exporting and tokenizing."""
