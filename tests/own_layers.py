"""A researcher's own layers. They need torch alone."""

from prcn import PRCConv2d


class Soft(PRCConv2d):
    def __init__(self, *args, temperature: float = 1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.temperature = temperature

    def reduce(self, maps):
        return self.temperature * (maps / self.temperature).logsumexp(2)


class Mean(PRCConv2d):
    def reduce(self, maps):
        return maps.mean(2)
