"""Other tools' exact orders. These make those tools' own calls to NumPy's generators."""
