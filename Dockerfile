# One image with both programs. It runs the consumer, unless the entrypoint is
# set to outbox-relay.
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH \
    go build -trimpath -ldflags='-s -w' -o /out/ ./cmd/consumer ./cmd/outbox-relay

FROM gcr.io/distroless/static-debian13:nonroot
COPY --from=build /out/ /usr/local/bin/
# By number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
# Health and metrics of the consumer, and of the relay.
EXPOSE 9090 9091
ENTRYPOINT ["consumer"]
CMD ["run"]
