"""Opening, describing, checking and tidying a store."""
