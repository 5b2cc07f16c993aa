"""Files of records with named columns: Arrow, Parquet and MDS."""
