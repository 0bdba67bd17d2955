# Takes OTLP and fans it out: latest values to Prometheus and CloudWatch, history to S3.
#
#   AWS_REGION=us-east-1 OTELCOL_S3_BUCKET=my-bucket otelcol-contrib --config config.yaml
#
# docs/destinations/collector.md lists the variables. There is no `batch` processor, because it acknowledges
# from memory: batches are made after the queues, which are on disk.

extensions:
  file_storage:
    directory: ${env:OTELCOL_DATA:-otelcol-data}
    create_directory: true
    directory_permissions: "0700" # The queues hold request headers.
    fsync: ${env:OTELCOL_FSYNC:-true}
    compaction: # Give the space back after an outage.
      directory: ${env:OTELCOL_DATA:-otelcol-data}
      on_rebound: true
      cleanup_on_start: true
  sigv4auth:
    region: ${env:AWS_REGION}
    service: monitoring

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:OTELCOL_HOST:-127.0.0.1}:${env:OTELCOL_GRPC_PORT:-4317}
        include_metadata: true
        max_recv_msg_size_mib: 20
      http:
        endpoint: ${env:OTELCOL_HOST:-127.0.0.1}:${env:OTELCOL_HTTP_PORT:-4318}
        include_metadata: true

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:OTELCOL_MEMORY_MIB:-2048}

  # awss3 files a batch under the prefix of its first resource, `..` included, and can keep
  # batches apart only by a header. So the header decides, if it is a plain folder name.
  transform/s3_prefix:
    log_statements: &prefix_from_header
      - delete_key(resource.attributes, "otel_ml.prefix")
      - >-
        set(resource.attributes["otel_ml.prefix"], otelcol.client.metadata["x-otel-ml-prefix"][0])
        where otelcol.client.metadata["x-otel-ml-prefix"] != nil
        and IsMatch(otelcol.client.metadata["x-otel-ml-prefix"][0],
        "^experiment=([a-z0-9][a-z0-9_-]{0,63}|[a-z0-9_-]{0,40}[.][0-9a-f]{16})$$")
    trace_statements: *prefix_from_header
    metric_statements: *prefix_from_header

  # otel_ml's gauges only repeat what its log records hold in full.
  filter/own_gauges:
    metric_conditions:
      - resource.attributes["otel_ml.writer"] != nil

  filter/cloudwatch_switch:
    metric_conditions:
      - resource.attributes != nil and "${env:OTELCOL_CLOUDWATCH:-on}" == "off"

  # Remove a name to send it too. CloudWatch bills by volume.
  filter/cloudwatch_cost:
    metric_conditions:
      - metric.name == "hw.energy"
      - metric.name == "hw.gpu.io"
      - metric.name == "otel_ml.rdma.io"
      - metric.name == "otel_ml.cgroup.memory.usage"
      - metric.name == "otel_ml.cgroup.memory.limit"

  # CloudWatch takes values within ±2^360. NaN fails every comparison, so it is withheld too.
  filter/cloudwatch_values:
    metric_conditions:
      - >-
        (metric.type == METRIC_DATA_TYPE_GAUGE or metric.type == METRIC_DATA_TYPE_SUM) and not
        (datapoint.value_double >= -2.3485425827738332e108
        and datapoint.value_double <= 2.3485425827738332e108)

  transform/cloudwatch_limits:
    metric_statements:
      - truncate_all(resource.attributes, 1024)
      - truncate_all(datapoint.attributes, 1024)
      - >-
        set(datapoint.value_double, 0.0) where datapoint.value_double != 0.0
        and datapoint.value_double > -4.3e-109 and datapoint.value_double < 4.3e-109

exporters:
  prometheus:
    endpoint: ${env:OTELCOL_METRICS_HOST:-127.0.0.1}:${env:OTELCOL_METRICS_PORT:-8889}
    # Writers repeat their values every 5 s, so this is how long a series outlives its writer.
    metric_expiration: ${env:OTELCOL_METRICS_EXPIRY:-60s}
    without_scope_info: true
    resource_constant_labels: # For prometheus-adapter.yaml.
      included: [k8s.namespace.name, k8s.pod.name]

  otlp_http/cloudwatch:
    endpoint: ${env:OTELCOL_CLOUDWATCH_ENDPOINT:-https://monitoring.${env:AWS_REGION}.amazonaws.com}
    auth:
      authenticator: sigv4auth
    retry_on_failure: &for_ever
      initial_interval: 1s
      max_interval: ${env:OTELCOL_RETRY_INTERVAL:-30s}
      max_elapsed_time: 0
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: ${env:OTELCOL_CLOUDWATCH_QUEUE_BYTES:-4000000000}
      # A request may hold 1,000 points and 1 MB. Only one of the two can be set, and 250 points
      # stay under 1 MB even with experiment, trial and metric names of the greatest length.
      batch: { sizer: items, min_size: 250, max_size: 250, flush_timeout: 2s }

  awss3:
    marshaler: otlp_proto
    resource_attrs_to_s3:
      s3_prefix: otel_ml.prefix
    s3uploader:
      region: ${env:AWS_REGION}
      s3_bucket: ${env:OTELCOL_S3_BUCKET}
      s3_base_prefix: ${env:OTELCOL_S3_PREFIX:-otel-ml}
      s3_prefix: shared # For senders that name no experiment.
      s3_partition_format: year=%Y/month=%m/day=%d
      s3_partition_timezone: UTC
      unique_key_func_name: uuidv7 # The default is nine random digits, and a clash overwrites.
      compression: gzip
      s3_force_path_style: ${env:OTELCOL_S3_PATH_STYLE:-false}
    timeout: 60s
    retry_on_failure: *for_ever
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: ${env:OTELCOL_S3_QUEUE_BYTES:-8000000000}
      num_consumers: 4
      batch:
        min_size: ${env:OTELCOL_S3_BATCH_BYTES:-4000000}
        flush_timeout: ${env:OTELCOL_S3_INTERVAL:-30s}
        partition:
          metadata_keys: [x-otel-ml-prefix]

service:
  extensions: [file_storage, sigv4auth]
  pipelines:
    metrics/prometheus:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [prometheus]
    metrics/cloudwatch:
      receivers: [otlp]
      processors:
        - memory_limiter
        - filter/cloudwatch_switch
        - filter/cloudwatch_cost
        - filter/cloudwatch_values
        - transform/cloudwatch_limits
      exporters: [otlp_http/cloudwatch]
    metrics/s3:
      receivers: [otlp]
      processors: [memory_limiter, filter/own_gauges, transform/s3_prefix]
      exporters: [awss3]
    logs:
      receivers: [otlp]
      processors: [memory_limiter, transform/s3_prefix]
      exporters: [awss3]
    traces:
      receivers: [otlp]
      processors: [memory_limiter, transform/s3_prefix]
      exporters: [awss3]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: ${env:OTELCOL_METRICS_HOST:-127.0.0.1}
                port: ${env:OTELCOL_OWN_METRICS_PORT:-8888}
                without_scope_info: true
                without_type_suffix: true
                without_units: true
