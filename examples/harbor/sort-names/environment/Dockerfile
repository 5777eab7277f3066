FROM debian:bookworm-slim
WORKDIR /app
RUN printf 'cedar\nalder\nbirch\n' > names.txt
