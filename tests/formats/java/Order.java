// Writes order.hex, with org.apache.avro:avro:1.12.2 and its dependencies in lib/:
//     java -cp 'lib/*' Order.java > order.hex

import java.io.*;
import java.math.BigDecimal;
import java.nio.ByteBuffer;
import java.time.*;
import java.util.*;
import org.apache.avro.*;
import org.apache.avro.data.TimeConversions;
import org.apache.avro.generic.*;
import org.apache.avro.io.*;
import org.apache.avro.util.TimePeriod;

public class Order {
    public static void main(String[] arguments) throws IOException {
        Schema schema = new Schema.Parser().parse(new File("order.avsc"));
        GenericData model = new GenericData();
        List.of(
            new Conversions.UUIDConversion(),
            new Conversions.DecimalConversion(),
            new Conversions.BigDecimalConversion(),
            new Conversions.DurationConversion(),
            new TimeConversions.DateConversion(),
            new TimeConversions.TimeMicrosConversion(),
            new TimeConversions.TimestampMillisConversion(),
            new TimeConversions.TimestampNanosConversion(),
            new TimeConversions.LocalTimestampMicrosConversion()
        ).forEach(model::addLogicalTypeConversion);

        Schema either = schema.getField("either").schema().getElementType();
        GenericRecord item = new GenericData.Record(either.getTypes().get(3));
        item.put("sku", "a");
        UUID id = UUID.fromString("123e4567-e89b-12d3-a456-426614174000");
        Instant at = Instant.parse("2025-01-31T09:30:00.123456789Z");
        GenericRecord order = new GenericData.Record(schema);
        order.put("id", Long.MAX_VALUE);
        order.put("uuid", id);
        order.put("packed_uuid", id);
        order.put("total", new BigDecimal("-12345678901234567890.123456780"));
        order.put("fee", new BigDecimal("-0.50"));
        order.put("rate", new BigDecimal("1.2E-7"));
        order.put("weight", 0.1f);
        order.put("state", new GenericData.EnumSymbol(schema.getField("state").schema(), "PAID"));
        order.put("blob", ByteBuffer.wrap(new byte[] {-1, 0}));
        order.put("day", LocalDate.parse("1969-12-31"));
        order.put("time", LocalTime.parse("09:30:00.000001"));
        order.put("at", at);
        order.put("at_nanos", at);
        order.put("local", LocalDateTime.ofInstant(at, ZoneOffset.UTC));
        order.put("term", TimePeriod.of(1, 2, 3));
        order.put("either", Arrays.asList(null, 7L, "\u00e9\ud83d\ude00", item));
        order.put("labels", Map.of("a", 1.5));

        ByteArrayOutputStream bytes = new ByteArrayOutputStream();
        Encoder encoder = EncoderFactory.get().directBinaryEncoder(bytes, null);
        new GenericDatumWriter<GenericRecord>(schema, model).write(order, encoder);
        System.out.println(HexFormat.of().formatHex(bytes.toByteArray()));
    }
}
