# A real S3 server for the tests. Without micromamba, put `weed` on the PATH instead.
.PHONY: seaweedfs test-stores

seaweedfs: build/seaweedfs/bin/weed

build/seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix $(abspath build/seaweedfs) --override-channels \
		--channel conda-forge seaweedfs=4.18

# The tests of S3 again, on each other kind of store. `make test-servers` has a short form of this.
S3_TESTS := tests/storage tests/destinations/test_s3.py tests/read/test_s3.py tests/checkpoints
S3_PYTEST = $(PYTEST) -m "not soak" $(S3_TESTS)
# These set moto's page size, or need Glacier.
ONLY_ON_MOTO := test_long_listings_are_paged or test_strangers_are_ignored

test-stores: seaweedfs .venv/dev
	TEST_S3=seaweedfs $(S3_PYTEST) -k "not ($(ONLY_ON_MOTO))"
	TEST_S3=keeps-framing $(S3_PYTEST)
	TEST_S3=wants-md5 $(S3_PYTEST)
	TEST_S3=one-checksum $(S3_PYTEST)

soak: test-stores
