"""The registry client: tokens, redirects and retries."""
