"""The operator's settings for model calls: `[model]` in TOML."""

from pydantic import BaseModel, ConfigDict, Field, field_validator


class InferenceSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    retries: int | None = Field(default=None, ge=0, description="How often a call is sent again after a passing fault.")
    outage_timeout: float | None = Field(
        default=None, ge=0, description="Seconds that a call waits for an endpoint that has answered before."
    )
    backoff: float = Field(
        default=0.25, ge=0, description="Seconds before the first retry, at most. It doubles each time."
    )
    max_backoff: float = Field(default=30, ge=0, description="Where the doubling ends. Retry-After may ask for longer.")
    connect_timeout: float = Field(default=10, gt=0, description="Seconds to open a connection.")
    read_timeout: float | None = Field(
        default=None, gt=0, description="Seconds of silence after which a call is given up."
    )
    max_reply_bytes: int = Field(default=256 << 20, gt=0, description="The largest reply that is read.")
    max_agent_body_bytes: int = Field(default=1 << 30, gt=0, description="The largest request that an agent may send.")
    use_proxy: bool = Field(
        default=False, description="Call models through HTTPS_PROXY or HTTP_PROXY, but for NO_PROXY."
    )
    allowed_urls: list[str] | None = Field(default=None, description="URLs that a request's base_url must lie under.")
    allowed_tokenizers: list[str] | None = Field(default=None, description="Tokenizers that a request may name.")

    @property
    def retry_limit(self) -> int:
        return 4 if self.retries is None else self.retries

    @property
    def patience(self) -> float:
        """The `outage_timeout` in force. An operator who sets only `retries` gets that many, and no more."""
        if self.outage_timeout is None:
            return 600.0 if self.retries is None else 0.0
        return self.outage_timeout

    @field_validator("allowed_urls")
    @classmethod
    def _are_urls(cls, urls: list[str] | None) -> list[str] | None:
        from .endpoint import parse_url

        for url in urls or ():
            parse_url(url)
        return urls
