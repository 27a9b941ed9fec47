"""Where the text comes from, and how it is gathered into samples."""
