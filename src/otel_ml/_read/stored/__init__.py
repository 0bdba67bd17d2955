"""Parts as Parquet files, in an archive or in the cache. See `docs/internals/format.md`."""
