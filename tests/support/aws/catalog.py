"""Service Quotas and the Pricing API. The prices and the per-type quotas are made up."""

import json

from tests.support.aws.server import Refusal, page_of

TYPES = ("ml.m5.large", "ml.m5.xlarge", "ml.c5.xlarge", "ml.g4dn.xlarge", "ml.g4dn.12xlarge", "ml.g5.12xlarge")
DEFAULT_QUOTAS = {
    "Number of instances across all training jobs": 4,
    "Number of instances across all spot training jobs": 4,
    "Maximum number of instances per training job": 20,
    "Maximum number of instances per spot training job": 20,
    "Longest run time for a training job": 432_000,
}


class Catalog:
    """Answers for Service Quotas and Pricing, from `quotas` and `prices`, which a test may change."""

    def __init__(self):
        self.quotas = {f"filler {number} for endpoint usage": 0 for number in range(150)}
        self.quotas |= {f"{name} for {job} job usage": 16 for name in TYPES for job in ("training", "spot training")}
        self.quotas |= {name: 16 for name in DEFAULT_QUOTAS if "across all" in name}
        self.prices = dict.fromkeys(TYPES, 0.5) | {"ml.g4dn.12xlarge": 4.0}

    def quota(self, name):
        return (DEFAULT_QUOTAS | self.quotas).get(name, float("inf"))

    def ListServiceQuotas(self, query):
        return _list(self.quotas, query)

    def ListAWSDefaultServiceQuotas(self, query):
        return _list(DEFAULT_QUOTAS, query)

    def GetProducts(self, query):
        products = [
            _product(instance, component, price * factor)
            for instance, price in self.prices.items()
            for component, factor in (("Hosting", 1.25), ("SpotTraining", 0.3), ("Training", 1))
        ]
        for term in query.get("Filters", ()):
            if term["Field"] != "regionCode":
                products = [one for one in products if one["product"]["attributes"][term["Field"]] == term["Value"]]
        page, more = page_of(products, query, 2)
        return {"PriceList": [json.dumps(product) for product in page], **more}


def _list(quotas, query):
    if query["ServiceCode"] != "sagemaker":
        raise Refusal("NoSuchResourceException")
    entries = [
        {"QuotaName": name, "QuotaCode": f"L-{number:08X}", "Value": float(value)}
        for number, (name, value) in enumerate(quotas.items())
    ]
    page, more = page_of(entries, query, 100)
    return {"Quotas": page, **more}


def _product(instance, component, price):
    dimensions = {"rate": {"unit": "Hrs", "pricePerUnit": {"USD": f"{price:.10f}"}}}
    return {
        "product": {"attributes": {"instanceName": instance, "component": component}},
        "terms": {"OnDemand": {"offer": {"priceDimensions": dimensions}}},
    }
