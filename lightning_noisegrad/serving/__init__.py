"""The detector that users deploy: fitting, saving, loading, exporting and scanning."""
