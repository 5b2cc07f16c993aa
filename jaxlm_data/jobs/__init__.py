"""Jobs that write folders: converting, exporting and tokenizing; and checking the result."""
