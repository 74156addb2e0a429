"""Languages, words, sentences, glossaries and blocklists. No I/O."""
