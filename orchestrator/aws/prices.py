"""On-demand prices from the Pricing API."""

import json
from contextlib import suppress

from orchestrator.aws.clients import Aws


def hourly_price(aws: Aws, instance: str) -> float | None:
    """Return the dollars per hour of one training instance in the caller's region, or None if AWS lists no price."""
    if aws.client("sagemaker").meta.partition != "aws":  # GovCloud has no such API, and China's gives no dollars
        return None
    # The API is served from three regions only, and each knows the prices of all.
    home = {"eu": "eu-central-1", "ap": "ap-south-1"}.get(aws.region[:2], "us-east-1")
    terms = {"instanceName": instance, "regionCode": aws.region}
    filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in terms.items()]
    products = aws.client("pricing", home).items(
        "get_products", "PriceList", ServiceCode="AmazonSageMaker", Filters=filters
    )
    return next(filter(None, map(_training_price, products)), None)


def _training_price(text: str) -> float | None:
    """Return a product's price if it is for training. An instance type is also listed for hosting and other uses."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        product = json.loads(text)
        attributes = product.get("product", {}).get("attributes", {})
        use = f"{attributes.get('component', '')} {attributes.get('usagetype', '')}".strip().lower()
        if use and ("train" not in use or "spot" in use):
            return None
        for offer in product["terms"]["OnDemand"].values():
            for dimension in offer["priceDimensions"].values():
                return float(dimension["pricePerUnit"]["USD"])
    return None
