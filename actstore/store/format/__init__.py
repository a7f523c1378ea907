"""What a store holds: its records, arrays, tables and indexes."""
